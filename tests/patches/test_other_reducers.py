"""Reducers of other libraries are used, whichever library is imported first."""

from tests.compat.scenarios import run_scenarios


def test_another_librarys_reducer_is_used_in_either_order():
    run_scenarios("""
        import functools, itertools, pickle
        import torch, torch.multiprocessing as mp
        from multiprocessing.reduction import ForkingPickler
        from torch.multiprocessing import reductions

        torch.set_num_threads(1)
        calls = []

        def counted(reducer):
            @functools.wraps(reducer)
            def reduce(obj):
                calls.append(type(obj))
                return reducer(obj)

            return reduce

        def install(name, cls, way):
            reducer = counted(getattr(reductions, name))
            if way == "register":
                ForkingPickler.register(cls, reducer)
            elif way == "assign":
                ForkingPickler._extra_reducers[cls] = reducer
            else:
                setattr(reductions, name, reducer)
                reductions.init_reductions()
            return reducer

        def sends(cls):
            queue, (reader, writer) = mp.Queue(), mp.Pipe()
            for put, get in (queue.put, queue.get), (writer.send, reader.recv):
                for tensor in torch.ones(3), torch.ones(3).share_memory_():
                    calls.clear()
                    put({"x": tensor})
                    get()["x"].add_(1)
                    assert calls == [cls] and tensor.tolist() == [2] * 3, calls

        def scenario(name, cls, way, first):
            if first:
                reducer = install(name, cls, way)
            import torchshare

            earlier = torchshare.empty(3).zero_()
            if not first:
                reducer = install(name, cls, way)
            sends(cls)
            address = earlier.data_ptr()
            pickle.loads(ForkingPickler.dumps(earlier)).add_(1)
            assert earlier.tolist() == [1] * 3 and earlier.data_ptr() == address
            torchshare.uninstall()
            sends(cls)
            torchshare.install()
            sends(cls)

        def torch_registers_its_own_again():
            import torchshare

            reductions.init_reductions()
            assert pickle.loads(ForkingPickler.dumps(torch.tensor(1j).conj())).item() == -1j

        def a_library_takes_its_reducer_back():
            import torchshare

            before = dict(ForkingPickler._extra_reducers)
            install("reduce_storage", torch.UntypedStorage, "register")
            ForkingPickler.register(torch.UntypedStorage, before[torch.UntypedStorage])
            assert ForkingPickler._extra_reducers == before

        def a_later_patch_outlasts_uninstall():
            import torchshare

            torch.Tensor.is_shared = theirs = counted(torch.Tensor.is_shared)
            torchshare.uninstall()
            assert torch.Tensor.is_shared is theirs

        def the_reducer_for_storages_is_removed(first):
            if first:
                del ForkingPickler._extra_reducers[torch.UntypedStorage]
            import torchshare

            torchshare.configure(transport="heap")
            assert torchshare.empty(3).is_shared() and torchshare.stats().transport == "heap"
            assert (ForkingPickler._extra_reducers.pop(torch.UntypedStorage, None) is None) == first
            torchshare.uninstall()

        def a_reducer_names_its_parameter_otherwise():
            stock = reductions.reduce_storage
            reductions.reduce_storage = lambda memory: stock(memory)
            import torchshare

            torchshare.configure(transport="heap")
            assert torchshare.stats().transport == "heap"

        kinds = {
            "reduce_tensor": torch.Tensor,
            "reduce_storage": torch.UntypedStorage,
            "reduce_typed_storage": torch.TypedStorage,
        }
        ways = "register", "assign", "patch"
        for kind, way, first in itertools.product(kinds.items(), ways, [True, False]):
            in_fork(scenario, *kind, way, first)
        in_fork(torch_registers_its_own_again)
        in_fork(a_library_takes_its_reducer_back)
        in_fork(a_later_patch_outlasts_uninstall)
        in_fork(the_reducer_for_storages_is_removed, True)
        in_fork(the_reducer_for_storages_is_removed, False)
        in_fork(a_reducer_names_its_parameter_otherwise)
    """)


def test_a_reducer_may_wrap_ours_or_be_removed():
    run_scenarios("""
        import torch, torch.multiprocessing as mp
        from multiprocessing.reduction import ForkingPickler
        from torch.nn import Parameter

        torch.set_num_threads(1)
        table, context = ForkingPickler._extra_reducers, mp.get_context("fork")

        class Subclass(torch.Tensor):
            pass

        def in_child(function, obj):
            queue = context.Queue()
            child = context.Process(target=lambda: function(queue.get(timeout=30)))
            child.start()
            queue.put(obj)
            child.join()
            assert child.exitcode == 0

        def rebuild(function, arguments):
            return function(*arguments)

        def wrapped():
            import torchshare

            previous = table[torch.Tensor]

            def reduce(tensor):
                function, arguments = previous(tensor)
                return rebuild, (function, arguments)

            for cls in torch.Tensor, Parameter, Subclass:
                ForkingPickler.register(cls, reduce)
            weight = Parameter(torch.ones(1))
            weight.label, weight.itself = "kept", weight
            weight.register_hook(lambda gradient: gradient * 3)
            dense = [torch.ones(1), weight, Parameter(torch.ones(1)), torch.ones(1).as_subclass(Subclass)]
            sent = [*dense, torch.eye(2).to_sparse(), torch.empty(0), torch.empty(1, device="meta")]

            def look(arrived):
                assert [*map(type, arrived)] == [*map(type, sent)]
                arrived[1].sum().backward()
                assert arrived[1].itself is arrived[1] and arrived[1].label == "kept"
                assert arrived[1].grad.item() == 3
                for tensor in arrived[:4]:
                    tensor.data.add_(1)

            in_child(look, sent)
            assert [tensor.item() for tensor in dense] == [2] * 4
            assert rebuild(*previous(weight)).item() == 2

        def removed(classes, first):
            if not first:
                import torchshare
            for cls in classes:
                table.pop(cls, None)
            import torchshare

            private = [torch.ones(1), Parameter(torch.ones(1)), torch.ones(1).as_subclass(Subclass)]
            for tensor in *private, torchshare.empty(1).fill_(1):
                in_child(lambda arrived: arrived.data.add_(1), tensor)
                assert tensor.item() == 1
            assert not any(tensor.is_shared() for tensor in private)

        in_fork(wrapped)
        for first in True, False:
            in_fork(removed, torch._storage_classes, first)
            in_fork(removed, [torch.Tensor, Parameter, *torch._storage_classes], first)
    """)

"""Hooks that a script defines, at its top level or under its guard."""

import pytest

from tests.support import run_script
from torchshare._pickling import script

SCRIPT = """
    import io, multiprocessing as mp, sys, threading, warnings
    import torch, torchshare
    from torch import nn

    calls = []
    SCALE = 2

    class TopLevel:
        def __call__(self, grad):
            return grad * 7

    def counted(grad):
        calls.append("hook")
        return grad * SCALE

    @torch.no_grad()
    def plus_one(module, args, out):
        return out + 1

    def hooked(*hooks):
        parameter = nn.Parameter(torch.ones(1))
        for hook in hooks:
            parameter.register_hook(hook)
        return parameter

    def gradient(parameter):
        parameter.sum().backward()
        return parameter.grad.item()

    def with_own_globals(parameter):
        global SCALE
        SCALE = 5
        calls.clear()
        return gradient(parameter), calls

    def save(model):
        torch.save(model, io.BytesIO())
        return model(torch.zeros(1)).item()

    def is_own_class(parameter):
        return [type(hook) for hook in parameter._backward_hooks.values()] == [TopLevel]

    def make_there():
        return hooked(TopLevel(), counted, lambda grad: grad + SCALE)

    def identity(obj):
        return obj

    def load_and_run(data):
        with warnings.catch_warnings(record=True, action="always") as caught:
            parameter = mp.reduction.ForkingPickler.loads(data)
        return gradient(parameter), [str(warning.message) for warning in caught]

    if __name__ == "__main__":
        warnings.simplefilter("error", torchshare.TorchShareWarning)
        with mp.get_context(sys.argv[1]).Pool(1) as pool:
            def there(function, *args):
                return pool.apply_async(function, args).get(60)

            import xml.dom.minidom
            offset = 10

            def helper(grad):
                return grad + offset

            def guarded(grad):
                assert xml.dom.minidom.parseString("<a/>")
                return helper(grad) * 2

            class Guarded:
                def __init__(self, factor):
                    self.factor = factor

                def __call__(self, grad):
                    return helper(grad) * self.factor if isinstance(self, Guarded) else None

            assert there(gradient, hooked(guarded)) == 22
            assert there(gradient, hooked(Guarded(3))) == 33
            offset = 20
            assert there(gradient, hooked(guarded)) == 42, "a global that was filled in went stale"
            assert gradient(there(identity, hooked(guarded, Guarded(1)))) == 62

            target = hooked()
            target.register_hook(lambda grad: grad * len(target._backward_hooks))
            target.register_hook(counted)
            assert there(with_own_globals, target) == (10, ["hook"]) and not calls

            for factor in (2, 3):
                def scaled(grad, factor=factor):
                    return grad * factor

                assert there(gradient, hooked(scaled)) == factor

            model = nn.Identity()
            model.register_forward_hook(plus_one)
            assert there(save, model) == 1

            assert there(is_own_class, hooked(TopLevel()))
            assert gradient(there(make_there)) == 16

            lock = threading.Lock()

            def needs_lock(grad):
                with lock:
                    return grad * 100

            parameter = hooked(needs_lock, guarded)
            value, (warning,) = there(load_and_run, bytes(mp.reduction.ForkingPickler.dumps(parameter)))
            assert value == 42 and "uses the global 'lock'" in warning, (value, warning)
        print("done")
"""


@pytest.mark.slow
def test_hooks_of_a_script(method):
    assert run_script(SCRIPT, method).stdout == "done\n"


@pytest.mark.slow
def test_top_level_globals_and_defaults_are_the_receivers_own_and_are_not_moved(method):
    source = """
        import io, multiprocessing as mp, sys, torch, torchshare

        SMALL, LARGE, LOG, SEEN = torch.ones(1), torch.ones(1 << 20), [], []

        def hook(module, args, out, seen=SEEN, dtype=torch.float64):
            seen.append(len(LOG))
            return out + SMALL + LARGE[0]

        def work(model):
            torch.save(model, io.BytesIO())
            return model(torch.zeros(1)).item(), SEEN

        if __name__ == "__main__":
            with mp.get_context(sys.argv[1]).Pool(1) as pool:
                model = torch.nn.Identity()
                model.register_forward_hook(hook)
                LOG.append(bytes(1 << 20))
                assert pool.apply_async(work, (model,)).get(60) == (2, [0])
                assert len(mp.reduction.ForkingPickler.dumps(model)) < 10_000
                assert not SMALL.is_shared() and not LARGE.is_shared()
    """
    run_script(source, method)


@pytest.mark.slow
def test_a_worker_that_was_forked_before_a_top_level_definition_gets_a_copy():
    run_script("""
        import multiprocessing as mp, torch, torchshare

        def gradient(parameter):
            parameter.sum().backward()
            return parameter.grad.item()

        pool = mp.get_context("fork").Pool(1)
        mask, parameter = torch.tensor([3.0]), torch.nn.Parameter(torch.ones(1))

        def masked(grad, bounds=(0, 9)):
            return (grad * mask).clamp(*bounds)

        parameter.register_hook(masked)
        assert pool.apply_async(gradient, (parameter,)).get(60) == 3 and not mask.is_shared()
        parameter.register_hook(lambda grad, held=mask: held.add_(1) * 0)
        assert pool.apply_async(gradient, (parameter,)).get(60) == 0 and mask == 4
        pool.terminate()
    """)


@pytest.mark.parametrize(
    ("file", "source", "expected"),
    [
        ("run.py", "x = 1", True),
        ("run.py", "y, (x, *z) = f()", True),
        ("run.py", "def x(): ...", True),
        ("run.py", "x: int = 1", True),
        ("run.py", "x: int", False),
        ("run.py", "y = [x for x in z]", False),
        ("run.py", "x = None\nif __name__ == '__main__':\n    x = 1", False),
        ("run.py", "if y:\n    x = 1", False),
        ("run.py", "x = 1\ndel x", False),
        ("__main__.py", "x = 1", False),
    ],
)
def test_which_names_a_spawned_child_is_sure_to_have(tmp_path, file, source, expected):
    (tmp_path / file).write_text(source)
    assert script.defines({"__name__": "__main__", "__file__": str(tmp_path / file)}, "x") == expected

class Sink:
    def write(self, data: object) -> None:
        pass

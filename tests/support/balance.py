"""A balance that ignores the clock, since a simulated GPU's times mean nothing."""

from kt_service.runner.offload.balance import Balance, SidecarTimes


class EvenBalance(Balance):
    """It fetches one expert ahead, and the sidecar takes as long for any expert as a copy does."""

    def note_sidecar(self, calls, nanoseconds):
        pass

    def choose(self, layer, rows, fetched, tokens, copy, gap, shares):
        return super().choose(layer, rows, fetched, 1, 1, 0, shares)

    def ahead(self, layer, absent, copy, gap, most):
        return super().ahead(layer, absent, 1, 1, 1)


def even_balance(layout):
    return EvenBalance(SidecarTimes([1, 1e9], [1, 1]), layout)

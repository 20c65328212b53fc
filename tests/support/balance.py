"""A balance that ignores the clock, since a simulated GPU's times mean nothing."""

from kt_service.runner.offload.balance import Balance, Pace, SidecarTimes


class EvenBalance(Balance):
    """It fetches one expert ahead, and the sidecar takes as long for any expert as a copy does."""

    def note_sidecar(self, calls, nanoseconds):
        pass

    def choose(self, layer, rows, fetched, tokens, pace, shares):
        return super().choose(layer, rows, fetched, 1, Pace(1, 1, 0), shares)

    def ahead(self, layer, absent, pace, most):
        return super().ahead(layer, absent, Pace(1, 1, 1), 1)


def even_balance(layout):
    return EvenBalance(SidecarTimes([1, 1e9], [1, 1]), layout)

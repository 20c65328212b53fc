"""Decides when a long prefill gives way to the running decodes."""

LONGEST_GAP_SECONDS = 0.25
MARGIN = 1.08  # a turn may be slower than the one before
PREFILL_SHARE = 0.75  # of the time. It wins where a decode step is too slow for both


class PrefillPacer:
    """One layer is always under way, so each turn of the prefill is planned from the times of the turn before."""

    def __init__(self) -> None:
        self._decode_seconds: float | None = None  # the first decode comes after one layer, and shows both times
        self._layer_seconds = self._turn_seconds = 0.0
        self._turn_layers = 0

    def note_layer(self, seconds: float) -> None:
        self._turn_seconds += seconds
        self._turn_layers += 1

    def note_decode(self, wait_for_layer: float, seconds: float) -> None:
        self._layer_seconds = (self._turn_seconds + wait_for_layer) / self._turn_layers
        self._decode_seconds, self._turn_seconds, self._turn_layers = seconds, 0.0, 0

    @property
    def decode_is_due(self) -> bool:
        if not self._turn_layers or self._decode_seconds is None:
            return bool(self._turn_layers)
        prefill = max(self._turn_seconds, self._turn_layers * self._layer_seconds)
        next_gap = prefill + self._layer_seconds + self._decode_seconds
        min_prefill = self._decode_seconds * PREFILL_SHARE / (1 - PREFILL_SHARE)
        # Both limits get the margin, unless there is no room for it between them.
        return any(
            margin * next_gap > LONGEST_GAP_SECONDS and prefill >= margin * min_prefill for margin in (MARGIN, 1)
        )

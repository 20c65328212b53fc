"""Varied text for the parity test, model-written: prose, code, arithmetic, other languages, a chat and data."""

TEXTS = [
    """The ferry left the harbour twenty minutes late, because a delivery van had stalled on the ramp and nobody could
find its driver. Marta stood at the rail with her brother's letter folded in her coat pocket. She had read it four times
on the train and still could not decide whether it was an apology or an invoice. The island, when it came out of the
rain, looked smaller than she remembered: a church, a fuel tank, a row of houses painted in whatever colours had been
cheap that year. Her father used to say that the sea gives back everything it takes, only never to the same person.
She had thought it a foolish thing to say then, and she thought so now, but she found herself scanning the shingle all
the same. A dog was waiting at the end of the pier. It was not their dog, of course; that one had been dead for eleven
years. It followed her up the hill anyway, stopping when she stopped, and sat down at the gate as if it had been told
to see her home. The key was under the second flowerpot. Inside, the kitchen smelled of paraffin and apples.""",
    '''def merge_intervals(intervals: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Join the intervals that overlap or touch."""
    merged = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end))
        else:
            merged.append((start, end))
    return merged

assert merge_intervals([(5, 9), (1, 3), (2, 4)]) == [(1, 4), (5, 9)]

SELECT station, AVG(rainfall_mm) AS mean FROM readings WHERE year >= 2015 GROUP BY station ORDER BY mean DESC;''',
    """A tank holds 840 litres. One pipe fills it in 12 minutes, and a drain empties it in 21 minutes. With both open,
the level rises by 840/12 - 840/21 = 70 - 40 = 30 litres a minute, so the tank is full after 28 minutes. In general,
$t = \\frac{ab}{b - a}$, which grows without bound as $b$ approaches $a$.""",
    """清晨的菜市场总是最热闹的。卖豆腐的老人四点就起床，把第一板豆腐摆在门口。我问他为什么不退休，他笑着说，\
闲下来反而睡不着。街对面新开了一家咖啡店，年轻人排着队。""",
    """Der Zug nach Lübeck fällt heute wegen Bauarbeiten aus; bitte benutzen Sie den Bus vor dem Bahnhof.
La bibliothèque sera fermée lundi, mais les livres peuvent être déposés dans la boîte près de l'entrée.
Mañana por la tarde habrá tormentas en la sierra, así que conviene salir temprano y llevar ropa de abrigo.""",
    """<|start_of_role|>user<|end_of_role|>Why does bread go stale faster in the fridge?<|end_of_text|>
<|start_of_role|>assistant<|end_of_role|>Staling is mostly not drying out. As a loaf cools, its starch slowly forms
crystals again and pushes water out of the crumb, and this happens fastest a few degrees above freezing. Keep bread at
room temperature for a day or two, or slice and freeze it. Toasting melts the crystals for a while.<|end_of_text|>""",
    """{"order": 70412, "customer": {"name": "Ines Okafor", "city": "Porto"}, "items": [{"sku": "LMP-220", "count": 2,
"price": 34.5}, {"sku": "CBL-018", "count": 5, "price": 3.99}], "paid": true, "shipped": null}""",
    """Before replacing the pump, close both valves and let the pipe cool for an hour. Undo the four bolts in a cross,
lift the housing straight up, and keep the old gasket to match its size. If the shaft turns freely by hand, the fault is
probably the capacitor (part 12 in the diagram), which costs a tenth as much and needs no draining at all.""",
]

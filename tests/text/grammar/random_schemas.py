"""Random JSON schemas, each with a way to draw valid values for it, whose keys come in random order."""

import itertools

KEYS = ["path", "text", "city", "year", "where", "a", "ab", "name", "type", "items", "é", "two words", "x-1"]
WORDS = ["Oslo", " ", "\n", "\n\n", "\t", '"', "\\", "{", "}", "]", "<", ">", "é中🦊", "80", "null", "a b"]
MARKUP = [
    *('<service>\n  <parameter name="port">80</parameter>\n  <parameter name="host">a</parameter>\n</service>',),
    *("<function>\n  <parameter>x</parameter>\n</function>", "</parameter>", "\n</parameter>\n", "<parameter=path>"),
    *("<function=f>", "</function>", "<tool_call>", "</tool_call>", "<think>", "</think>", "</invoke>", "```", "\n```"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "</minimax:tool_call>", "</｜DSML｜parameter>"),
    *("<｜tool▁call▁end｜>", "<｜tool▁sep｜>", "<|tool_call_end|>", "<|call|>", "<|end|>", "[TOOL_CALLS]", '"}'),
    *("call:f{", "<|channel>thought", '<|"|>', '<|"|', "<tool_call|>"),
]


class Drawer:
    """`is_writable` says which strings the syntax can hold as an argument of their own."""

    def __init__(self, random, is_writable=lambda text: True):
        self._random, self._is_writable = random, is_writable
        self._definitions, self._numbers = {}, itertools.count()

    def parameters(self):
        """A schema of an object, and a function that draws such an object."""
        self._definitions = {}
        schema, draw = self._random.choice([self._object, self._object, self._tagged_union, self._extension])(2)
        return schema | {"$defs": self._definitions}, draw

    def _any(self, depth):
        scalars = [self._string, self._string, self._limited_string, self._number, self._listed, self._nullable]
        containers = [self._object, self._object, self._array, self._map, self._tagged_union, self._extension]
        return self._perhaps_by_reference(*self._random.choice(scalars + containers * bool(depth))(depth - 1))

    def _perhaps_by_reference(self, schema, draw):
        if self._random.random() < 0.75:
            return schema, draw
        self._definitions[name := f"d{next(self._numbers)}"] = schema
        return {"$ref": f"#/$defs/{name}", "description": "elsewhere"}, draw

    def _text(self, fits=lambda text: True):
        while True:
            pieces = self._random.choices([WORDS, MARKUP], k=self._random.randint(0, 4))
            if self._is_writable(text := "".join(map(self._random.choice, pieces))) and fits(text):
                return text

    def _string(self, _):
        return {"type": "string"}, self._text

    def _limited_string(self, _):
        limits, fits = self._random.choice(
            [
                ({"minLength": 1}, bool),
                ({"minLength": 14, "maxLength": 150}, lambda text: 14 <= len(text) <= 150),
                ({"maxLength": 4000}, lambda text: True),
                ({"pattern": "^<|é"}, lambda text: text.startswith("<") or "é" in text),
            ]
        )
        return {"type": "string", **limits}, lambda: self._text(fits)

    def _number(self, _):
        schema, values = self._random.choice(
            [
                ({"type": "integer"}, [0, -7, 2020, 2**70]),
                ({"type": "integer", "minimum": 1, "exclusiveMaximum": 100}, [1, 12, 99]),
                ({"type": "number"}, [0, -1.5, 1e-07, 2e22]),
                ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, [1, 0.25, 1e-05, 2.5e-09]),
                ({"type": "boolean"}, [True, False]),
                ({"type": ["integer", "null"]}, [3, None]),
            ]
        )
        return schema, lambda: self._random.choice(values)

    def _listed(self, _):
        options = ["1", "fast", "faster", "é", "</parameter>", 2, 2**53 + 1, 1.5, True, None, [1], {"b": 1, "a": "x"}]
        values = self._random.sample(options, 3)
        return {"enum": values}, lambda: self._reordered(self._random.choice(values))

    def _nullable(self, depth):
        schema, draw = self._random.choice([self._string, self._limited_string, self._number])(depth)

        def draw_either():
            value = draw()
            return None if value == "null" or self._random.random() < 0.3 else value

        return {"anyOf": [schema, {"type": "null"}]}, draw_either

    def _array(self, depth):
        (item, draw), least = self._any(depth), self._random.randint(0, 2)
        if self._random.random() < 0.3:
            first, draw_first = self._any(depth)
            return {"type": "array", "prefixItems": [first], "items": item}, lambda: [draw_first(), draw()]
        schema = {"type": "array", "items": item, "minItems": least, "maxItems": 3}
        return schema, lambda: [draw() for _ in range(self._random.randint(least, 3))]

    def _map(self, depth):
        value, draw = self._any(depth)
        rule = self._random.choice([{"additionalProperties": value}, {"patternProperties": {"^[a-z]": value}}])
        return {"type": "object", **rule}, lambda: {key: draw() for key in self._random.sample(KEYS[:8], 2)}

    def _object(self, depth, keys=KEYS):
        members = {key: self._any(depth) for key in self._random.sample(keys, self._random.randint(1, 4))}
        required = [key for key in members if self._random.random() < 0.3]

        def draw():
            present = [key for key in members if key in required or self._random.random() < 0.7]
            return self._reordered({key: members[key][1]() for key in present})

        properties = {key: schema for key, (schema, _) in members.items()}
        return {"type": "object", "properties": properties, "required": required}, draw

    def _tagged_union(self, depth):
        """The branches share keys, to which they give different types."""
        branches = {action: self._object(depth, KEYS[:4]) for action in ("list", "delete", "move")}
        for action, (schema, _) in branches.items():
            schema["properties"]["action"], schema["required"] = {"const": action}, [*schema["required"], "action"]

        def draw():
            action = self._random.choice(list(branches))
            return self._reordered({"action": action} | branches[action][1]())

        options = [self._perhaps_by_reference(*branch)[0] for branch in branches.values()]
        return {"type": "object", self._random.choice(["oneOf", "anyOf"]): options}, draw

    def _extension(self, depth):
        root, draw_root = self._object(depth, KEYS[:5])
        bases = [self._perhaps_by_reference(*self._object(depth, keys)) for keys in (KEYS[5:9], KEYS[9:])]
        schema = root | {"allOf": [base for base, _ in bases]}
        return schema, lambda: self._reordered(draw_root() | bases[0][1]() | bases[1][1]())

    def _reordered(self, value):
        return dict(self._random.sample(list(value.items()), len(value))) if isinstance(value, dict) else value

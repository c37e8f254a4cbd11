"""The grammar of a call whose arguments stand between tags."""

from omnizoo.plugin import TaggedParameters
from omnizoo.prompt.tool_text import empty_ending
from omnizoo.sampling.structured.lark import Layout, any_order, literal, other_key
from omnizoo.sampling.structured.parameters import Parameters, Value
from omnizoo.sampling.structured.strings import string_terms, text_without

_JSON_STARTS = {"array": (r"\[", r' \t\r\n0-9"\[\]{tfn\-'), "object": (r"\{", r' \t\r\n"}'), "number": (r"0-9\-", "")}
"""Of each type, the characters that may come first, and second."""


class TaggedArguments:
    """One tool's arguments, each at most once and in any order."""

    def __init__(self, parameters: Parameters, tags: TaggedParameters) -> None:
        self.parameters = parameters
        self.unenforced = list(parameters.unenforced)
        self._tags = tags
        self._ending = tags.after_value.rstrip() or tags.after_value
        """No string can hold it."""
        self._values = [*parameters.listed.values(), *filter(None, [parameters.others])]
        self._strings = [
            [string_terms(branch, self._ending, self.unenforced) for branch in value.strings] for value in self._values
        ]

    def rules(self, name: str, layout: Layout) -> list[str]:
        """The rule `name`, and those that it uses."""
        tags, (listed, required, others, _) = self._tags, self.parameters
        text, keys = f"{name.upper()}_TEXT", [literal(tags.before_key + key + tags.after_key) for key in listed]
        rules = [f"{text}: {text_without(self._ending, is_begun=bool(empty_ending(tags)))}"]
        if others:
            key = other_key(r"[^<>\n]{1,128}", listed)
            rules.append(f"{name.upper()}_KEY: {literal(tags.before_key)} {key} {literal(tags.after_key)}")
            keys.append(f"{name.upper()}_KEY")
        for index, (key, value, strings) in enumerate(zip(keys, self._values, self._strings, strict=True)):
            rules += self._argument(f"{name}_{index}", key, value, [[*terms, text] for terms in strings], layout)
        arguments = [f"{name}_{index}" for index in range(len(listed))]
        return rules + any_order(name, arguments, len(required), f"{name}_{len(listed)}" if others else None)

    def _argument(self, name: str, key: str, value: Value, strings: list[list[str]], layout: Layout) -> list[str]:
        end, rules, choices = literal(self._tags.after_value), [], []
        if value.json and all(len(terms) > 1 for terms in strings):  # JSON is among the strings, if those are free
            rules.append(f"{name}_json: {value.json.rule(layout)}")
            choices.append(f"{name}_json {end}")
            strings = [[*terms, *self._unlike_json(value)] for terms in strings]
        # Templates write earlier calls' true, false and null as Python does, and so may the model.
        constants = [literal(each) for each in value.constants]
        if texts := " | ".join([*map(" & ".join, strings), *constants]):
            short = empty_ending(self._tags)
            empty = f' | (({texts}) & "") {literal(short)}' if short and strings else ""
            rules.append(f"{name.upper()}: ({texts}) {end}{empty}")
            choices.append(name.upper())
        return [*rules, f"{name}: {key} ({' | '.join(choices)})"]

    def _unlike_json(self, value: Value) -> list[str]:
        """The lexer follows a string for as long as it can and never goes back, so none may begin as the JSON does."""
        starts = {kind: start for kind, start in _JSON_STARTS.items() if kind in value.types}
        if not starts:
            return []
        in_number, ending = r"0-9.eE+\-", rf"\x{{{ord(self._ending[0]):x}}}"
        choices = [f"[^{''.join(first for first, _ in starts.values())}].*"]
        for first, second in starts.values():  # a number is one lexeme, so only what follows it counts
            choices.append(
                f"[{first}]" + (f"[^{second}].*" if second else f"[{in_number}]*([^{in_number}{ending}].*)?")
            )
        return [f"/(?s:{'|'.join(choices)})?/"]

def cheapest_with_each_kind(family):
    """For each kind of media that the family takes, the shortest case that has a raw prompt and that kind."""

    def length(case):
        return sum(entry[1] if isinstance(entry, list) else 1 for entry in case.fields["prompt_token_ids"])

    cases = [case for case in family.cases.values() if not case.is_chat and not case.adapter]
    by_kind = {kind: case for case in sorted(cases, key=length, reverse=True) for kind in case.fields.get("media", {})}
    assert by_kind
    return by_kind


def warnings_about_the_prompt(output):
    """A thinking model that is given a token or two is also cut short in its thoughts."""
    return [warning for warning in output.warnings if "inside its thoughts" not in warning]

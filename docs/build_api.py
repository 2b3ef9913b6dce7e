"""Write docs/api.md from the docstrings. `make docs` runs this, and a test keeps them in step."""

from pathlib import Path

import griffe

ROOT = Path(__file__).parents[1]
SECTIONS = {
    "Packing": [
        "preprocess_thd",
        "preprocess_bshd",
        "Packed",
        "Spec",
        "assert_round_trip",
    ],
    "Planning": ["plan", "prefix_tree", "Plan", "Cost"],
    "The actor": [
        "Actor",
        "Critic",
        "Optimizer",
        "Parallel",
        "actor.options.ModelOptions",
        "actor_forward",
        "token_log_probs",
        "ChunkTable",
    ],
    "Objectives and advantages": [
        "TokenObjective",
        "SampleObjective",
        "Terms",
        "rl.losses.PolicyLoss",
        "rl.losses.GspoLoss",
        "rl.losses.CispoLoss",
        "rl.losses.ValueLoss",
        "rl.losses.token_weights",
        "rl.advantages.group_advantages",
        "rl.advantages.gae",
        "rl.advantages.whiten",
    ],
    "Episodes": ["Environment"],
    "Weight formats": [
        "quant.quantize",
        "quant.Quantized",
        "quant.skeleton",
        "quant.expand_scales",
    ],
    "Integrations": [
        "integrations.transformers.log_probs",
        "integrations.transformers.backward",
        "integrations.transformers.check",
        "integrations.verl.enable",
        "integrations.verl.disable",
    ],
}
# Members that other packages of rlpack call, and users do not.
INTERNAL = {
    "run",
    "terms",
    "of_piece",
    "on_device",
    "taxes_sharing",
    "fill_weights",
    "layouts",
    "check_parameters",
    "on_new_weights",
    "outputs",
    "has_value_head",
    "owned",
    "count_from",
    "take_changed_weights",
    "check_world",
    "check",
    "packing",
    "uses_te",
}
HEADINGS = {
    "parameters": "Arguments",
    "attributes": "Attributes",
    "returns": "Returns",
    "raises": "Raises",
}


def one_line(text):
    return " ".join(text.split())


def signature(name, parameters):
    words = []
    for parameter in parameters:
        if parameter.name in ("self", "cls"):
            continue
        kind = parameter.kind
        if kind is griffe.ParameterKind.keyword_only and not any("*" in word for word in words):
            words.append("*")
        if kind is griffe.ParameterKind.var_positional:
            words.append(f"*{parameter.name}")
        elif kind is griffe.ParameterKind.var_keyword:
            words.append(f"**{parameter.name}")
        elif parameter.default is None:
            words.append(parameter.name)
        else:
            words.append(f"{parameter.name}={parameter.default}")
    return f"`{name}({', '.join(words)})`"


def paragraphs(docstring):
    options = {"warnings": False, "returns_multiple_items": False, "returns_named_value": False}
    for section in docstring.parse("google", **options):
        kind = section.kind.value
        if kind == "text":
            yield section.value
        elif kind == "returns":
            yield f"**Returns:** {one_line(section.value[0].description)}"
        else:
            labels = [item.annotation if kind == "raises" else item.name for item in section.value]
            items = zip(labels, section.value, strict=True)
            lines = [f"- `{label}`: {one_line(item.description)}" for label, item in items]
            yield "\n".join([f"**{HEADINGS[kind]}**", "", *lines])


def members(owner, shown):
    """The documented members of a class, with those of its bases, each shown under one class."""
    attributes = []
    methods = []
    for name, member in owner.all_members.items():
        if name.startswith("_") or name in INTERNAL or not member.docstring:
            continue
        target = member.final_target if member.is_alias else member
        if target.path in shown:
            continue
        shown.add(target.path)
        if member.is_function:
            methods.append(f"#### {signature(f'{owner.name}.{name}', member.parameters)}")
            methods.extend(paragraphs(member.docstring))
        else:
            attributes.append(f"- `{name}`: {one_line(member.docstring.value)}")
    if attributes:
        yield "\n".join(["**Members**", "", *attributes])
    yield from methods


def page():
    package = griffe.load("rlpack", search_paths=[ROOT], resolve_aliases=True)
    parts = [
        "# API reference",
        "Built from the docstrings by `make docs`. B counts samples, S is their padded length, and "
        "T counts packed rows. The [glossary](glossary.md) has the other words. A member that two "
        "classes inherit is listed under the first.",
    ]
    shown = set()
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        for name in names:
            item = package[name]
            parts.append(f"### `rlpack.{name}`")
            if item.is_function or (item.parameters and name != "Packed"):
                parts.append(signature(item.name, item.parameters))
            parts.extend(paragraphs(item.docstring))
            if item.is_class:
                parts.extend(members(item, shown))
    errors = package["errors"]
    parts += ["## Errors", *paragraphs(errors.docstring)]
    lines = [f"- `{name}`: {error.docstring.value}" for name, error in errors.classes.items()]
    return "\n\n".join([*parts, "\n".join(lines)]) + "\n"


if __name__ == "__main__":
    (ROOT / "docs/api.md").write_text(page())

"""An answer's Markdown as a tree from which the page makes elements. It holds no HTML, and nothing to fetch."""

import re
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

MOST_CHARACTERS = 1 << 17
_MOST_CELLS = 1 << 15

Node = str | dict[str, Any]

# Entities are HTML, and a reference's definition would vanish from the text.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable(["entity", "reference"])
_PARSER.parse("a")  # the first parse lists its rules, and must not share that with another thread
_DEEPEST = _PARSER.options["maxNesting"] - 1


def blocks_of(text: str) -> list[dict[str, Any]]:
    """Each has the `line` where it starts, a `tag`, and `children`, which are strings and further elements.

    What the parser would cut, or take long over, is given as it was written.
    """
    lines = re.split(r"\r\n?|\n", text)
    tokens = _PARSER.parse(text) if _most_cells(lines) <= _MOST_CELLS else None
    if tokens is None or any(each.level >= _DEEPEST for token in tokens for each in (token, *(token.children or ()))):
        return [{"tag": "pre", "children": [text], "line": 0}]
    return [_element(block, lines) | {"line": block.map and block.map[0]} for block in SyntaxTreeNode(tokens).children]


def _most_cells(lines: list[str]) -> int:
    """Every row is filled up to its table's width, so a short text can make millions."""
    total = width = 0
    for line in lines:
        width = max(width, line.count("|")) if line.strip(" \t") else 0
        total += width
    return total


def _element(node: SyntaxTreeNode, lines: list[str]) -> dict[str, Any]:
    if node.type in ("fence", "code_block", "code_inline"):
        first_line = f"{node.info}\n" if len(node.info.split()) > 1 else ""  # one word names a language
        return {"tag": "code" if node.type == "code_inline" else "pre", "children": [first_line + node.content]}
    if node.type == "table" and node.map:  # the parser drops the cells that have no heading
        source = "\n".join(lines[slice(*node.map)])
        cells = "".join(each.content for each in node.walk() if each.type == "inline")
        if sum(map(str.isalnum, cells)) < sum(map(str.isalnum, source)):
            return {"tag": "pre", "children": [source]}
    element: dict[str, Any] = {"tag": node.tag, "children": _children(node, lines)}
    if node.type == "list_item" and node.info:  # a browser would count for itself, and hide a gap
        element["value"] = int(node.info)
    if "style" in node.attrs:
        element["align"] = str(node.attrs["style"]).removeprefix("text-align:")
    return element


def _children(parent: SyntaxTreeNode, lines: list[str]) -> list[Node]:
    found: list[Node] = []
    for node in parent.children:
        if node.type in ("text", "text_special"):
            found += [node.content] if node.content else []
        elif node.type in ("softbreak", "hardbreak"):  # a transcribed document means its lines
            found.append("\n")
        elif node.type in ("link", "image"):  # written out, since browsers connect even to a link that is hovered
            address = _PARSER.normalizeLinkText(str(node.attrs["href" if node.type == "link" else "src"]))
            found += [address] if node.markup == "autolink" else [*_children(node, lines), f" ({address})"]
        elif node.type == "inline" or node.hidden:
            found += _children(node, lines)
        else:
            found.append(_element(node, lines))
    return found

"""Read StableHLO that is mixed with dialects that only upstream knows, such as `sparse_tensor`.

Neither jaxlib's MLIR nor upstream's can parse such text, but both can parse any op in generic form.
So wherever jaxlib stops at an unknown op, upstream prints that one statement in generic form.
"""

from __future__ import annotations

import re

from sparse_jit_passes.stages import Request
from sparse_jit_passes.support.diagnostics import Diagnostic, PassError

from ..backend import interchange
from ..backend.worker import worker

_NAME = r"%[\w$.\-]+"
_ALIAS = re.compile(r"(?m)^[#!][\w.]+ *=[^<\n]*")
_ENCODING = re.compile(r"#sparse_tensor\.encoding(?=<)")
_NEXT_STATEMENT = re.compile(r'\s*(?:[%}^"]|return\b|call\b|\w+\.\w|\Z)')
_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|//.*|->|[(\[{<]|[)\]}>]|\n')


def for_upstream(source: str) -> str:
    is_mixed = False
    while True:
        try:
            with interchange.parsed(source) as module:
                plain = interchange.without_chlo(interchange.inlined(module))
                return interchange.for_upstream(plain, locations=True)
        except PassError as error:
            place = error.diagnostics[0]
            if not re.match(r"Dialect `\w+' not found for custom op", place.message):
                raise
        source = _with_generic_op(source, place) if is_mixed else _with_plain_encodings(source)
        is_mixed = True


def _end_of_statement(source: str, start: int, is_attribute: bool = False) -> int:
    depth = 0
    for token in _TOKEN.finditer(source, start):
        depth += (token[0] in "([{<") - (token[0] in ")]}>")
        is_at_break = token[0] == "\n" and _NEXT_STATEMENT.match(source, token.end())
        if depth < 0 or (depth == 0 and is_at_break):
            return token.start()
        if depth == 0 and is_attribute:
            return token.end()
    return len(source)


def _generic(text: str) -> str:
    return worker.run(Request(text, (), is_generic=True)).text


def _replaced(source: str, start: int, end: int, text: str) -> str:
    """Replace a span with `text` on one line, and add newlines so that locations stay true."""
    lines = "\n" * source.count("\n", start, end)
    return source[:start] + text.replace("\n", " ") + lines + source[end:]


def _aliases(source: str) -> str:
    found = (x for x in _ALIAS.finditer(source) if "loc(" not in x[0])
    return "".join(
        f"{source[x.start() : _end_of_statement(source, x.end(), True)]}\n" for x in found
    )


def _with_plain_encodings(source: str) -> str:
    """Spell each encoding as upstream prints it, since jaxlib takes two spellings for two types."""
    for found in reversed(list(_ENCODING.finditer(source))):
        end = _end_of_statement(source, found.end(), is_attribute=True)
        printed = _generic(f'"x.y"() {{z = {source[found.start() : end]}}} : () -> ()')
        source = _replaced(source, found.start(), end, re.findall(r"\{z = (.*)\} :", printed)[0])
    return source


def _with_generic_op(source: str, place: Diagnostic) -> str:
    """Rewrite the op at `place` in generic form."""
    start = len("".join(source.splitlines(keepends=True)[: place.line - 1])) + place.column - 1
    end = _end_of_statement(source, start)
    statement = re.sub(r"\s+loc\(.*\)\s*$", "", source[start:end])
    types: dict[str, str] = {}  # the types of the op's operands, learned from upstream's errors
    while True:
        arguments = ", ".join(f"{name}: {type}" for name, type in types.items())
        head = f'{_aliases(source)}"x.y"() ({{ ^bb0({arguments}):\n'
        text = f'{head}{statement}\n"x.end"() : () -> ()\n}}) : () -> ()'
        try:
            printed = _generic(text)
            break
        except PassError as error:
            if not _learn(types, error.diagnostics[0], text):
                message = error.diagnostics[0].message
                raise PassError(Diagnostic(message, "", place.line, place.column)) from None
    names = {f"%arg{n}": name for n, name in enumerate(types)}
    op = re.findall(r'(?s)\n *(?:%[\w:]+ = )?("(?!x\.y)\w+\..*)\n *"x\.end"', printed)[0]
    op = re.sub(_NAME, lambda x: names.get(x[0], f"%line{place.line}_{x[0][1:]}"), op)
    return _replaced(source, start, end, op)


def _learn(types: dict[str, str], complaint: Diagnostic, text: str) -> bool:
    """Add to `types` what an error reveals about an operand, and tell whether that was new."""
    if "undeclared SSA value" in complaint.message:
        rest = text.splitlines()[complaint.line - 1][complaint.column - 1 :]
        name, type = re.findall(_NAME, rest)[0], "none"
    elif found := re.search(
        r"value '(.*?)' expects different type.*?: '(.*)' vs 'none'", complaint.message
    ):
        name, type = found.groups()
    else:
        return False
    is_new, types[name] = types.get(name) != type, type
    return is_new

"""A MkDocs hook that turns each formula into MathML, so that the site loads no script from elsewhere."""

import html
import re

from latex2mathml.converter import convert


def on_page_content(content: str, **_: object) -> str:
    def as_mathml(found: re.Match[str]) -> str:
        return convert(html.unescape(found[1]).strip(), display="block")

    return re.sub(r'<div class="arithmatex">\\\[(.*?)\\\]</div>', as_mathml, content, flags=re.DOTALL)

"""Build an SVG picture shape by shape. The charts of a study and of the benchmark are both drawn with it. No I/O."""

from xml.etree import ElementTree


class Svg:
    """A white picture, measured in pixels from its top left corner. Later shapes cover earlier ones."""

    def __init__(self, title: str, *, width: int, height: int, font_size: int, text_colour: str) -> None:
        """The `title` is not drawn: it is for screen readers and tooltips."""
        self._root = _element(
            "svg",
            width=width,
            height=height,
            xmlns="http://www.w3.org/2000/svg",
            viewBox=f"0 0 {width} {height}",
            role="img",
            font_family="sans-serif",
            font_size=font_size,
            fill=text_colour,
        )
        self.add("title", title)
        self.add("rect", fill="white", width=width, height=height)

    def add(self, tag: str, text: str | None = None, **attributes: object) -> None:
        """Write an attribute's hyphens as underscores, as in `text_anchor`."""
        element = _element(tag, **attributes)
        if text is not None:
            element.text = "".join(filter(str.isprintable, text))  # XML has no way to write control characters
        self._root.append(element)

    def to_xml(self) -> str:
        ElementTree.indent(self._root)
        return ElementTree.tostring(self._root, encoding="unicode") + "\n"


def _element(tag: str, **attributes: object) -> ElementTree.Element:
    return ElementTree.Element(tag, {name.replace("_", "-"): str(value) for name, value in attributes.items()})

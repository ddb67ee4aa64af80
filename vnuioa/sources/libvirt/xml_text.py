"""XML that is edited where it stands. ElementTree and lxml would rewrite its quotes and spacing, and swamp a diff."""

import re
from xml.etree.ElementTree import Element
from xml.parsers import expat

STEP = "  "
_START = re.compile(rb"""<(?:[^>"']|"[^"]*"|'[^']*')*>""")
_ATTRIBUTE = re.compile(r"""(\s+)([^\s=]+)(\s*=\s*)("[^"]*"|'[^']*')""")
_REMARKS = re.compile(r"(?:[ \t]*<!--.*?-->)*", re.DOTALL)


class Tag(Element):
    """An element that knows its own text. It is read like any other, and changed only through these methods."""

    def __init__(self, tag: str, attrib: dict[str, str], head: str, margin: str) -> None:
        super().__init__(tag, attrib)
        self.head, self.foot = head, ""
        self.margin = margin  # the line break and the indent before it, or "" within a line
        self.parts: list[str | Tag] = [""]  # text and children in turn, with text at both ends

    def __str__(self) -> str:
        return self.head + "".join(map(str, self.parts)) + self.foot

    def all(self, path: str) -> list["Tag"]:
        return [each for each in self.iterfind(path) if isinstance(each, Tag)]

    def first(self, path: str) -> "Tag | None":
        return next(iter(self.all(path)), None)

    def put(self, **values: object) -> "Tag":
        """Sets attributes to numbers and plain words. None removes one."""
        for name, value in values.items():
            old = next((match for match in _ATTRIBUTE.finditer(self.head) if match[2] == name), None)
            start, end = old.span() if old else (len(self.head.removesuffix(">").removesuffix("/").rstrip()),) * 2
            lead, quote = ("".join(old.group(1, 2, 3)), old[4][0]) if old else (f" {name}=", "'")
            if value is None:
                self.attrib.pop(name, None)
                self.head = self.head[:start] + self.head[end:]
            elif self.get(name) != str(value):
                self.set(name, str(value))
                self.head = f"{self.head[:start]}{lead}{quote}{value}{quote}{self.head[end:]}"
        return self

    def add(self, tag: str, after: "Tag | None" = None, text: object = None, **values: object) -> "Tag":
        """A new child: the last, unless it is to follow another."""
        margins = (each.margin for each in self.all("*"))
        child = Tag(tag, {}, f"<{tag}/>", next(filter(None, margins), self.margin and self.margin + STEP)).put(**values)
        if text is not None:
            child.text = child.parts[0] = str(text)
            child._open()
        if not self.foot:
            self.parts = [self.margin]
            self._open()
        index = len(self.parts) - 1 if after is None else self.parts.index(after) + 1
        around = str(self.parts[index])
        remark = _REMARKS.match(around)
        split = remark.end() if after is not None and remark else len(around.rstrip())
        self.parts[index : index + 1] = [around[:split] + child.margin, child, around[split:]]
        self.insert(index // 2, child)
        return child

    def child(self, tag: str, after: "Tag | None" = None, **keys: object) -> "Tag":
        """The one with these attributes, which is added if there is none."""
        same = (each for each in self.all(tag) if all(each.get(k, "").strip() == str(v) for k, v in keys.items()))
        found = next(same, None)
        return self.add(tag, after, None, **keys) if found is None else found

    def discard(self, child: "Tag") -> None:
        """Its comments stay."""
        index = self.parts.index(child)
        before, remarks = str(self.parts[index - 1]), "".join(re.findall(r"<!--.*?-->", str(child), re.DOTALL))
        after = str(self.parts[index + 1])
        alone = not remarks and not after.lstrip(" \t").startswith("<")
        self.parts[index - 1 : index + 2] = [(before.removesuffix(child.margin) if alone else before) + remarks + after]
        self.remove(child)

    def _open(self) -> None:
        self.head, self.foot = self.head.removesuffix("/>").rstrip() + ">", f"</{self.tag}>"


def parse(text: str) -> Tag:
    """Of well-formed XML. The result stands for the whole file, and its one child is the root."""
    data, parser = text.encode(), expat.ParserCreate("utf-8")
    stack, done = [Tag("", {}, "", "")], 0

    def text_until(end: int) -> str:
        nonlocal done
        piece, done = data[done:end].decode(), end
        return piece

    def tag_text() -> str:
        match = _START.match(data, done)
        assert match
        return text_until(match.end())

    def start(name: str, attributes: dict[str, str]) -> None:
        parent, before = stack[-1], text_until(parser.CurrentByteIndex)
        line = before[before.rfind("\n") :] if "\n" in before else ""
        stack.append(tag := Tag(name, attributes, tag_text(), line if line.isspace() else ""))
        parent.parts[-1:] = [before, tag, ""]
        parent.append(tag)

    def end(_name: str) -> None:
        tag = stack.pop()
        if not tag.head.endswith("/>"):
            tag.parts[-1] = text_until(parser.CurrentByteIndex)
            tag.foot = tag_text()

    def characters(piece: str) -> None:
        stack[-1].text = (stack[-1].text or "") + piece

    parser.StartElementHandler, parser.EndElementHandler, parser.CharacterDataHandler = start, end, characters
    parser.Parse(data, True)
    stack[0].parts[-1] = text_until(len(data))
    return stack[0]

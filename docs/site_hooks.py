"""For `make docs`. The README is the first page, and each package's `__all__` its reference."""

import importlib
import inspect
import pkgutil
import re
import shutil
from pathlib import Path

import attrs
import griffe
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
PACKAGES = ["messages", "stores", "actors", "hosts", "dashboard"]
EXTRAS = [
    "dashboard.app.dashboard",
    "dashboard.django.dashboard_urls",
    "hosts.otel.Tracing",
    "hosts.sentry.Sentry",
    "hosts.django",
]
EXAMPLE = re.compile(r"^(Example:\n)((?:    .*\n|\n)+)", re.MULTILINE)
TWINS = "Each call that can wait has an awaitable twin, as in `await system.timers.set.aio(...)`."


def on_startup(**_):
    """mkdocstrings looks for folders that lie as they do once they are installed."""
    source = ROOT / "build/source/tickwright"
    shutil.rmtree(source, ignore_errors=True)
    for package in PACKAGES:
        shutil.copytree(ROOT / package, source / package)
    (source / "__init__.py").touch()


def on_files(files, config):
    readme = (ROOT / "README.md").read_text()
    pages = {"index.md": re.sub(r"\]\((?![a-z]+:|#)", "](../", readme).replace("](../docs/", "](")}
    for package in ("actors", "messages", "stores"):
        names = importlib.import_module(f"tickwright.{package}").__all__
        lead = TWINS if package == "actors" else ""
        entries = [f"{package}.{name}" for name in names]
        pages[f"reference/{package}.md"] = reference(f"tickwright.{package}", lead, entries)
    pages["reference/extras.md"] = reference("Dashboard, tracing and Django", "", EXTRAS)
    for path, content in pages.items():
        files.append(File.generated(config, path, content=content))


def reference(title, lead, entries):
    return "\n\n".join([f"# {title}", lead, *(f"::: tickwright.{entry}" for entry in entries)])


def on_page_markdown(markdown, page, **_):
    """The site has no source files, so a link to one becomes text that tells its path."""

    def as_text(link):
        label, path = link.groups()
        if not (ROOT / path).exists():
            raise PluginError(f"{page.file.src_uri} links to {path}, which doesn't exist")
        return f'<abbr title="{path}">{label}</abbr>'

    return re.sub(r"\[([^]]+)\]\(\.\./([^)]+)\)", as_text, markdown)


class OurSource(griffe.Extension):
    def on_instance(self, *, obj, **_):
        """An example is plain text in `help()`, and code here."""
        if obj.docstring:
            fenced = r"\1    ```python\n\2    ```\n"
            obj.docstring.value = EXAMPLE.sub(fenced, f"{obj.docstring.value}\n")

    def on_class_members(self, *, cls, **_):
        """attrs writes a class's `__init__` only as the class is made, so its source has none."""
        is_attrs = any(each.callable_path.startswith("attrs.") for each in cls.decorators)
        # Django's classes can't be imported without a project, and none of them is built by users.
        if not is_attrs or "__init__" in cls.members or ".django" in cls.path:
            return
        parameters = [griffe.Parameter("self")]
        for name, it in inspect.signature(pkgutil.resolve_name(cls.path)).parameters.items():
            field = cls.members.get(name)
            default = "..." if it.default is attrs.NOTHING else repr(it.default)
            parameter = griffe.Parameter(
                name,
                annotation=field and field.annotation,
                kind=griffe.ParameterKind[it.kind.name.lower()],
                default=None if it.default is it.empty else default,
            )
            parameters.append(parameter)
        cls.set_member(
            "__init__", griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
        )

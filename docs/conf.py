import inspect
import shutil
from pathlib import Path

import rlloss
from rlloss.recipes.catalog import RECIPES

project = "rlloss"
release = rlloss.__version__
copyright = "2026, the rlloss developers"

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
html_theme = "furo"
html_title = "rlloss"

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # The notebooks are stored as run.

autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_default_options = {"exclude-members": "default_keys, named_parameters"}
napoleon_use_ivar = True

# Sphinx reads only below its own folder.
here = Path(__file__).parent
shutil.rmtree(here / "tutorials", ignore_errors=True)
shutil.copytree(here.parent / "tutorials", here / "tutorials", ignore=shutil.ignore_patterns(".*", "runs"))

# One section per recipe, for settings.md.
SECTION = """## `{name}`

```{{eval-rst}}
.. autoclass:: rlloss.recipes.{module}.Config
   :members:
   :inherited-members: RunConfig
```
"""
(here / "_build").mkdir(exist_ok=True)
(here / "_build" / "settings.md").write_text(
    "\n".join(SECTION.format(name=name, module=name.replace("-", "_")) for name in RECIPES)
)


def constructor_signature(app, what, name, obj, options, signature, returns):
    """Leave the annotations out. A module's __new__(*args, **kwargs) would also hide the arguments of __init__."""
    if what == "class" and name.endswith("Config"):
        return "", None  # Its fields are listed below it.
    if what == "class" and inspect.isfunction(obj.__init__):
        parameters = list(inspect.signature(obj.__init__).parameters.values())[1:]
        return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters])), None
    return None


def keep_colons(app, what, name, obj, options, lines):
    """Napoleon would take all that comes before a colon, as in module:function, for a setting's type."""
    if what == "attribute" and lines and "module:" in lines[0]:
        lines.insert(0, "\\ ")


def links_to_the_copy(app, name, source):
    """The pages and the notebooks link to each other where a checkout has them."""
    source[0] = source[0].replace("](../tutorials/", "](tutorials/").replace("](../docs/", "](../")


def setup(app):
    app.connect("source-read", links_to_the_copy)
    app.connect("autodoc-process-docstring", keep_colons, priority=400)
    app.connect("autodoc-process-signature", constructor_signature)

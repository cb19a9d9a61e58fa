"""One attention call that is right on any machine and runs the fastest eligible kernel."""

from pathlib import Path

# In a clone, backends/ and configs/ lie beside this package; an install puts them inside it.
_clone = Path(__file__).parent.parent
if (_clone / "backends" / "naive.py").is_file():
    __path__.append(str(_clone))

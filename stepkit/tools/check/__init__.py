"""`stepkit check`: one module for each kind of fault. `examine.py` puts them in order."""

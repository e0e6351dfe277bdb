"""`python -m meshwright` is `mw`."""

from meshwright.cli import main

main()

import sys

from rlloss.recipes.cli import main

sys.exit(main())

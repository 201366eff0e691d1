import sys

from lodtensor.cli import main

sys.exit(main())

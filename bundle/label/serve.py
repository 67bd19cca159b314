"""MONAI Label's command, with the origins that may call it. Usage: serve.py ORIGIN,ORIGIN start_server ..."""

import sys

from monailabel.config import settings
from monailabel.main import Main

if __name__ == "__main__":
    # Label's own variable for this would end each origin with a slash, which no browser sends.
    settings.MONAI_LABEL_CORS_ORIGINS = sys.argv.pop(1).split(",")
    settings.MONAI_LABEL_DICOMWEB_SEARCH_FILTER = {"Modality": "MR"}
    del sys.path[0]  # Label finds the app by the name `main`, which this folder also holds.
    Main().run()

"""A shop that sends one email for each order, whatever fails.

    python examples/shop/manage.py            # migrates, and serves http://127.0.0.1:8000
    python examples/shop/manage.py tickwright status

Its files and sent emails are in SHOP_DATA, by default ./shop-data. SHOP_DATABASE may name a
PostgreSQL database, as "host=127.0.0.1 dbname=shop", which is then Tickwright's store too.
"""

import os
import sys

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
    if sys.argv[1:]:
        execute_from_command_line()
    else:
        execute_from_command_line([sys.argv[0], "migrate", "--run-syncdb", "--verbosity=0"])
        execute_from_command_line([sys.argv[0], "runserver", os.environ.get("SHOP_PORT", "8000")])

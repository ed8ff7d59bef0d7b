import os
from pathlib import Path

BASE_DIR = Path(os.environ.get("SHOP_DATA", "shop-data")).absolute()
(SENT := BASE_DIR / "sent").mkdir(parents=True, exist_ok=True)

INSTALLED_APPS = ["tickwright.hosts.django", "shop"]
TICKWRIGHT = {"SETUP": "shop.background.setup"}

if options := dict(pair.split("=") for pair in os.environ.get("SHOP_DATABASE", "").split()):
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname")}
else:
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": BASE_DIR / "shop.sqlite3"}
    options = {"transaction_mode": "IMMEDIATE", "init_command": "PRAGMA journal_mode = WAL"}
DATABASES = {"default": database | {"OPTIONS": options}}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "shop.views"
SECRET_KEY = "only an example"

import json
import os

BASE_DIR = os.getcwd()
CONTRIB = ["django.contrib.auth", "django.contrib.contenttypes", "django.contrib.sessions"]
INSTALLED_APPS = [*CONTRIB, "tickwright.hosts.django", "club"]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
]
ROOT_URLCONF = "club.urls"
LOGIN = '<form method="post">{% csrf_token %}{{ form }}<button>Go</button></form>'
LOADER = ("django.template.loaders.locmem.Loader", {"registration/login.html": LOGIN})
TEMPLATES = [
    {"BACKEND": "django.template.backends.django.DjangoTemplates", "OPTIONS": {"loaders": [LOADER]}}
]
ALLOWED_HOSTS = ["127.0.0.1"]
DATABASES = {"default": json.loads(os.environ["DATABASE"])}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
TICKWRIGHT = {"SETUP": "club.background.setup"} | json.loads(os.environ.get("TICKWRIGHT", "{}"))
TASKS = {
    "default": {"BACKEND": "tickwright.hosts.django.Backend", "QUEUES": ["default", "mail"]},
    "patient": {
        "BACKEND": "tickwright.hosts.django.Backend",
        "QUEUES": [],
        "OPTIONS": {"ATTEMPTS": 3, "CONCURRENCY": 1},
    },
    "hurried": {"BACKEND": "tickwright.hosts.django.Backend", "OPTIONS": {"TIMEOUT": 0.5}},
    "at once": {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"},
}
SECRET_KEY = "a test"

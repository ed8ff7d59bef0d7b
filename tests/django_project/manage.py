"""A project for `test_django.py`. DATABASE is its entry in `DATABASES`, as JSON."""

import os

from django.core.management import execute_from_command_line

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "club.settings")
execute_from_command_line()

from django.contrib.auth.views import LoginView
from django.http import HttpResponse
from django.urls import path

from tickwright.dashboard.django import dashboard_urls

from .models import Member

urlpatterns = [
    path("ops/jobs/", dashboard_urls()),
    path("accounts/login/", LoginView.as_view()),
    path("", lambda request: HttpResponse(f"{Member.objects.count()} members")),
]

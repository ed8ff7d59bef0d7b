from django.urls import path

from tickwright.dashboard.django import dashboard_urls

urlpatterns = [path("ops/jobs/", dashboard_urls())]

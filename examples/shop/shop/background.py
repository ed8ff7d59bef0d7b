from datetime import timedelta

from django.conf import settings
from django.core.mail import EmailMessage
from django.utils import timezone

from tickwright.actors import BacklogWorker, TtlExpirer
from tickwright.hosts.django import model_shape

from .models import Order


def setup(system):
    system.spawn(BacklogWorker("emails", send_confirmations, lease=2, attempts=20))
    system.spawn(TtlExpirer([model_shape(Order, created="placed_at", ttl=timedelta(days=365))]))


def send_confirmations(batch):
    for task in batch:
        number, to = task.payload["order"], task.payload["to"]
        message = EmailMessage(f"Order {number}", "Thank you.", "shop@example.com", [to])
        # A kill can run this twice. The id stays, as a provider's idempotency key must.
        (settings.SENT / f"{task.id}.eml").write_text(message.message().as_string())
        Order.objects.filter(id=number).update(confirmed_at=timezone.now())

from django.db import transaction
from django.http import HttpResponse
from django.shortcuts import redirect
from django.urls import path
from django.utils.html import format_html, format_html_join

from tickwright.hosts.django import outbox

from .models import Order

PAGE = """<!doctype html><title>Shop</title><h1>Shop</h1>
<form method=post action=/orders>
<input name=email type=email value=customer@example.com aria-label=Email>
<button name=card value=good>Order</button>
<button name=card value=declined>Order, with a card that is declined</button>
</form><ul>{}</ul>"""


class Declined(Exception):
    pass


def home(request):
    orders = Order.objects.order_by("-id")[:20]
    rows = ((it.id, it.email, "sent" if it.confirmed_at else "on its way") for it in orders)
    return HttpResponse(format_html(PAGE, format_html_join("", "<li>{}: email to {} {}", rows)))


def place_order(request):
    try:
        with transaction.atomic():
            order = Order.objects.create(email=request.POST["email"])
            outbox.publish("emails", f"order:{order.id}", {"order": order.id, "to": order.email})
            if request.POST["card"] == "declined":
                raise Declined
    except Declined:
        return HttpResponse("Declined. There is no order, and there will be no email.", status=402)
    return redirect("/")


urlpatterns = [path("", home), path("orders", place_order)]

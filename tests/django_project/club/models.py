import uuid

from django.db import models


class Member(models.Model):
    name = models.TextField(default="")
    joined_at = models.DateTimeField(null=True)
    seen_on = models.DateField(null=True)
    is_honorary = models.BooleanField(null=True)


class Badge(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    member = models.ForeignKey(Member, models.CASCADE)
    won_at = models.DateTimeField(null=True)


class Debt(models.Model):
    member = models.ForeignKey(Member, models.PROTECT)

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


class Softly(models.QuerySet):
    def delete(self):
        return self.update(is_hidden=True)


class Note(models.Model):
    kind = models.TextField()
    at = models.DateTimeField()
    is_hidden = models.BooleanField(default=False)
    objects = Softly.as_manager()


class OnlyDebug(models.Manager):
    def get_queryset(self):
        return super().get_queryset().filter(kind="debug")


class DebugNote(Note):
    objects = OnlyDebug()

    class Meta:
        proxy = True


class Post(models.Model):
    title = models.TextField()
    at = models.DateTimeField()
    parent = models.ForeignKey("self", models.CASCADE, null=True)
    quotes = models.ForeignKey("Reply", models.CASCADE, null=True, related_name="+")


class Reply(models.Model):
    post = models.ForeignKey(Post, models.CASCADE)


class Review(Post):
    stars = models.IntegerField()

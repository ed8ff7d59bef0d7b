"""A node that runs `functions.py` on the store that it is given. It has no guard on purpose."""

import sys
import threading

import functions

from tickwright.actors import ActorSystem, TaskWorker

print("main has run", flush=True)
ActorSystem(sys.argv[1]).spawn(TaskWorker([functions]))
threading.Event().wait()

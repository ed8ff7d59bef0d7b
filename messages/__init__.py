"""Frozen values: commands, replies, events, captured state and errors."""

from .backlog import Batch, DeadTask, Entry, QueueStats, Task, WorkReport
from .control import ActorStats, GetStats, Health, Pause, Resume, SetInterval, Shutdown, StopReport, Tick
from .errors import ActorNotFound, ActorStopped, AskTimeout, ClaimLost, Deadlock, HandlerExited, InvalidType, InvalidValue, MailboxFull, Refused, RelocationError, SpotExists, SpotMoved, SpotNotFound, StoreError, StoreMismatch, StoreUnavailable, TickwrightError
from .events import ActorEnded, ActorFailed, ActorRestarted, BatchFailed, DeadLetter, Escalated, Event, LeaseLost, SpotHandlerFailed, StoreFailed, StoreRecovered, TaskDead, TimerHandlerFailed, TimerStopped, TimersRedefined, WorkAbandoned
from .spots import AbortRelocation, CaptureSpot, CommitRelocation, RestoreSpot, SendToSpot, SpotHostReport, SpotTick, StartSpot, StopSpot
from .state import SpotState, TimerState
from .timers import ScanReport, Timer, TimerPage, WaitingTimer

__all__ = ['AbortRelocation', 'ActorEnded', 'ActorFailed', 'ActorNotFound', 'ActorRestarted', 'ActorStats', 'ActorStopped', 'AskTimeout', 'Batch', 'BatchFailed', 'CaptureSpot', 'ClaimLost', 'CommitRelocation', 'DeadLetter', 'DeadTask', 'Deadlock', 'Entry', 'Escalated', 'Event', 'GetStats', 'HandlerExited', 'Health', 'InvalidType', 'InvalidValue', 'LeaseLost', 'MailboxFull', 'Pause', 'QueueStats', 'Refused', 'RelocationError', 'RestoreSpot', 'Resume', 'ScanReport', 'SendToSpot', 'SetInterval', 'Shutdown', 'SpotExists', 'SpotHandlerFailed', 'SpotHostReport', 'SpotMoved', 'SpotNotFound', 'SpotState', 'SpotTick', 'StartSpot', 'StopReport', 'StopSpot', 'StoreError', 'StoreFailed', 'StoreMismatch', 'StoreRecovered', 'StoreUnavailable', 'Task', 'TaskDead', 'Tick', 'TickwrightError', 'Timer', 'TimerHandlerFailed', 'TimerPage', 'TimerState', 'TimerStopped', 'TimersRedefined', 'WaitingTimer', 'WorkAbandoned', 'WorkReport']

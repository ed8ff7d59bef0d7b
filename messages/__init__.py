"""Frozen values: commands, replies, events, captured state and errors."""

from .control import ActorStats, GetStats, Health, Pause, Resume, SetInterval, Shutdown, StopReport, Tick
from .errors import ActorNotFound, ActorStopped, AskTimeout, Deadlock, HandlerExited, InvalidType, InvalidValue, MailboxFull, Refused, RelocationError, SpotExists, SpotMoved, SpotNotFound, TickwrightError
from .events import ActorEnded, ActorFailed, ActorRestarted, DeadLetter, Escalated, Event, SpotHandlerFailed, TimerHandlerFailed, TimerStopped, TimersRedefined, WorkAbandoned
from .spots import AbortRelocation, CaptureSpot, CommitRelocation, RestoreSpot, SendToSpot, SpotHostReport, SpotTick, StartSpot, StopSpot
from .state import SpotState, TimerState

__all__ = ['AbortRelocation', 'ActorEnded', 'ActorFailed', 'ActorNotFound', 'ActorRestarted', 'ActorStats', 'ActorStopped', 'AskTimeout', 'CaptureSpot', 'CommitRelocation', 'DeadLetter', 'Deadlock', 'Escalated', 'Event', 'GetStats', 'HandlerExited', 'Health', 'InvalidType', 'InvalidValue', 'MailboxFull', 'Pause', 'Refused', 'RelocationError', 'RestoreSpot', 'Resume', 'SendToSpot', 'SetInterval', 'Shutdown', 'SpotExists', 'SpotHandlerFailed', 'SpotHostReport', 'SpotMoved', 'SpotNotFound', 'SpotState', 'SpotTick', 'StartSpot', 'StopReport', 'StopSpot', 'Tick', 'TickwrightError', 'TimerHandlerFailed', 'TimerState', 'TimerStopped', 'TimersRedefined', 'WorkAbandoned']

"""Frozen values: commands, replies, events, captured state and errors."""

from .backlog import Batch, DeadTask, Entry, QueueStats, Task, WorkReport
from .control import ActorStats, GetStats, Health, Pause, Resume, SetInterval, Shutdown, StopReport, Tick
from .errors import ActorNotFound, ActorStopped, AskTimeout, ClaimLost, Deadlock, HandlerExited, InvalidType, InvalidValue, MailboxFull, NodeNameTaken, NodeNotFound, Refused, RelocationError, RemoteError, SpotExists, SpotMoved, SpotNotFound, StoreError, StoreMismatch, StoreUnavailable, TickwrightError
from .events import ActorEnded, ActorFailed, ActorRestarted, BatchFailed, CheckpointFailed, DeadLetter, Escalated, Event, LeaseLost, SpotHandlerFailed, SpotLost, SpotParked, SpotRelocated, SpotsAdopted, StoreFailed, StoreRecovered, TaskDead, TimerHandlerFailed, TimerStopped, TimersRedefined, WorkAbandoned
from .nodes import DrainNode, DrainReport, NodeInfo, RelocateSpot, SpotInfo
from .spots import AbortRelocation, CaptureSpot, CommitRelocation, RestoreSpot, SendToSpot, SpotHostReport, SpotTick, StartSpot, StopSpot
from .state import SpotState, TimerState
from .timers import ScanReport, Timer, TimerPage, TimerStats, WaitingTimer

__all__ = ['AbortRelocation', 'ActorEnded', 'ActorFailed', 'ActorNotFound', 'ActorRestarted', 'ActorStats', 'ActorStopped', 'AskTimeout', 'Batch', 'BatchFailed', 'CaptureSpot', 'CheckpointFailed', 'ClaimLost', 'CommitRelocation', 'DeadLetter', 'DeadTask', 'Deadlock', 'DrainNode', 'DrainReport', 'Entry', 'Escalated', 'Event', 'GetStats', 'HandlerExited', 'Health', 'InvalidType', 'InvalidValue', 'LeaseLost', 'MailboxFull', 'NodeInfo', 'NodeNameTaken', 'NodeNotFound', 'Pause', 'QueueStats', 'Refused', 'RelocateSpot', 'RelocationError', 'RemoteError', 'RestoreSpot', 'Resume', 'ScanReport', 'SendToSpot', 'SetInterval', 'Shutdown', 'SpotExists', 'SpotHandlerFailed', 'SpotHostReport', 'SpotInfo', 'SpotLost', 'SpotMoved', 'SpotNotFound', 'SpotParked', 'SpotRelocated', 'SpotState', 'SpotTick', 'SpotsAdopted', 'StartSpot', 'StopReport', 'StopSpot', 'StoreError', 'StoreFailed', 'StoreMismatch', 'StoreRecovered', 'StoreUnavailable', 'Task', 'TaskDead', 'Tick', 'TickwrightError', 'Timer', 'TimerHandlerFailed', 'TimerPage', 'TimerState', 'TimerStats', 'TimerStopped', 'TimersRedefined', 'WaitingTimer', 'WorkAbandoned', 'WorkReport']

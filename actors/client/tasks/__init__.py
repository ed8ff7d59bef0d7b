"""Function tasks as their authors see them: `task`, `TaskContext` and `TaskRef`."""

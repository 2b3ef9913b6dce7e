"""The steps of `planner.plan`, in order: `samples`, `shares`, `cutting`, `levelling`."""

"""The search for the fastest or smallest model within a budget of quality.

| File | Job |
|---|---|
| `goal.py` | What it is asked for |
| `rows.py` | Divides the rows into those that fit, those that choose and those that are reported on |
| `candidates.py` | The recipes that may be tried |
| `judge.py` | Whether a trial is within the budget |
| `schedule.py` | Which candidate is tried next |
| `trials.py` | Makes the trials, on the choosing rows alone, until the time ends |
| `result.py` | Picks the winner, and reports on it. Only this file has the reported rows |
"""

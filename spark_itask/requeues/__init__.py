"""What makes a task's next attempt differ from the last. It knows nothing of Spark.

attempts  what each attempt writes down, and what the next does differently because of it
current   the attempt that this worker is running
turns     lets a task run alone, after it was ended beside another
watchdog  ends a worker before its executor passes a limit
"""

"""Schedules: their times, by a cron library, and their ticks in the log."""

"""Provides traces, metrics and logs. OpenTelemetry is imported only if something is exported."""

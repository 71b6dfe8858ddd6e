"""Answering NodeStreams, and recording the streams that follow."""

"""Trained networks as draws. They share one trainer, and differ in their anchors."""

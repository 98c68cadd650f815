"""The worker loop and the engines that it drives."""

"""Small helpers that do not import torch: input images, text files, validation and progress bars."""

"""Model selection without target labels, the verdict, and the choice of images to label."""

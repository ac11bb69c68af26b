"""Grove's PodCliqueSet."""

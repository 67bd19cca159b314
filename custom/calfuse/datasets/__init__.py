"""What training needs: slice sets with their caches, views and splits."""

"""Label schemes and data set layouts of other projects, and their conversion to glionode's labels."""

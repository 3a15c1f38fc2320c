# @package _global_
# No recipe: the defaults apply.

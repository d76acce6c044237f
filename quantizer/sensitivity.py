def worst_layers(*a):
    return ""

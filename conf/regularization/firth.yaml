# Firth's bias-reduced fit, for two classes. It stays finite where the classes are separated.
name: firth

"""The functions and classes that `kernship` exports, made from the layers below."""

"""The normal form of sums of products, and choosing the order in which to compute one.

`structure` reads one value as algebra, `forms` joins those readings into the normal form, `orders`
estimates ways to compute that, and `regrouping` builds the values of the cheapest.
"""
